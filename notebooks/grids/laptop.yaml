# The public data on models that fit a laptop. This grid makes the committed figures.
runs:
  - notebook: audit
    parameters: { model: HuggingFaceTB/SmolLM2-135M, other_model: HuggingFaceTB/SmolLM2-135M-Instruct, pairs: induction, n_pairs: 160, n_exact: 12, learn_steps: 150, size: 200, budgets: [50, 400] }
  - notebook: explain
  - notebook: syntax_circuits
    parameters:
      tasks: public
      programs: public
      n_controls: 59
      n_tried: 6
      n_written: 12
      new_tokens: 96
    vary:
      model:
        - HuggingFaceTB/SmolLM2-135M
        - HuggingFaceTB/SmolLM2-135M-Instruct
        - HuggingFaceTB/SmolLM2-360M
      language: [Rust, "C#", PHP]
  - notebook: circuit_stability
    parameters: { digits: 4, n_pairs: 60, steps: 3, seed: 1 }
    vary:
      model: [HuggingFaceTB/SmolLM2-360M]
      task: [arithmetic]
  - notebook: circuit_stability
    parameters: { n_pairs: 24, steps: 3, items: public, seed: 1 }
    vary:
      model: [HuggingFaceTB/SmolLM2-135M-Instruct]
      task: [boolean, sports]
  - notebook: knowledge_conflict
    parameters: { model: HuggingFaceTB/SmolLM2-135M, facts: public, n_coherent: 4, new_tokens: 5, seed: 1 }
    vary:
      tuned_model: [HuggingFaceTB/SmolLM2-135M-Instruct]
  - notebook: knowledge_conflict
    parameters: { model: HuggingFaceTB/SmolLM2-360M, facts: public, n_known: 64, n_coherent: 4, new_tokens: 5, seed: 1 }
    vary:
      tuned_model: [HuggingFaceTB/SmolLM2-360M-Instruct]
  # Each language has its own seed, and so its own taught model, circuit and samples. The share makes the circuit
  # about 2% of the weights, as the paper's is.
  - notebook: circuit_tuning
    parameters: &tuning
      data: public
      source: Indonesian
      n_competence: 210
      competence_rate: 0.0002
      share: 0.05
      methods: [circuit, random heads, LoRA, full]
      sizes: [25]
      n_seeds: 3
      n_valid: 48
      n_test: 80
      n_retention: 48
      n_perturbed: 8
      n_prose: 6
      max_tokens: 48
      seed: 1
    vary:
      target: [Acehnese]
  - notebook: circuit_tuning
    parameters: { <<: *tuning, seed: 2 }
    vary:
      target: [Buginese]
  - notebook: circuit_tuning
    parameters: { <<: *tuning, seed: 3, methods: [circuit, random heads, LoRA, full, heads only, norms only] }
    vary:
      target: [Javanese]
  - notebook: circuit_tuning
    parameters: { <<: *tuning, seed: 4 }
    vary:
      target: [Minangkabau]
  - notebook: pronoun_heads
    parameters: &pronouns
      { items: public, n_tuning: 300, n_selection: 64, n_test: 220, top: 3, masses: [0.01, 0.5, 0.99], n_draws: 2, n_translated: 24, seed: 1 }
    vary:
      model: [google-t5/t5-small]
      language: [German]
  - notebook: pronoun_heads
    parameters: { <<: *pronouns, n_tuning: 48, n_selection: 24, n_test: 80, top: 1, n_draws: 1, n_seeds: 1, n_translated: 4 }
    vary:
      model: [google-t5/t5-small]
      language: [French]
  - notebook: pronoun_heads
    parameters: { <<: *pronouns, n_context_tuning: 200, n_tuning: 48, n_selection: 12, n_test: 100, top: 1, n_draws: 1, n_seeds: 1, n_translated: 4 }
    vary:
      model: [google/flan-t5-small]
      language: [German]
