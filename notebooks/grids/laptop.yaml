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
  - notebook: circuit_tuning
    parameters: { data: public, n_competence: 64, sizes: [25, 50], n_seeds: 3, n_retention: 120, n_perturbed: 50, max_tokens: 64 }
    vary:
      model: [HuggingFaceTB/SmolLM2-135M]
      target: [Indonesian]
  - notebook: circuit_tuning
    parameters:
      data: public
      source: Indonesian
      n_competence: 256
      competence_rate: 0.00005
      n_discovery: 24
      methods: [circuit, random heads, LoRA, full]
      sizes: [50]
      n_seeds: 1
      n_retention: 120
      n_perturbed: 50
      max_tokens: 64
    vary:
      model: [HuggingFaceTB/SmolLM2-360M-Instruct]
      target: [Javanese]
  - notebook: circuit_tuning
    parameters: { task: nli, n_competence: 249, methods: [circuit, full], sizes: [48], n_seeds: 1, n_retention: 120 }
    vary:
      model: [HuggingFaceTB/SmolLM2-135M]
      target: [Spanish]
  - notebook: pronoun_heads
    parameters: &pronouns
      { items: public, n_tuning: 300, n_selection: 64, n_test: 220, top: 3, masses: [0.01, 0.5, 0.99], n_draws: 2, n_translated: 24, seed: 1 }
    vary:
      model: [google-t5/t5-small]
      language: [German, French]
  - notebook: pronoun_heads
    parameters: { <<: *pronouns, n_context_tuning: 200, n_tuning: 48, n_selection: 12, n_test: 100, top: 1, n_draws: 1, n_seeds: 1, n_translated: 4 }
    vary:
      model: [google/flan-t5-small]
      language: [German]
