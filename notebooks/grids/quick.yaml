# A first look, on small models and the starter data: only the models are downloaded. The audit and explain
# keep their defaults. The studies get small samples, so expect wide intervals; the starter grid has their defaults.
runs:
  - notebook: audit
  - notebook: explain
  - notebook: syntax_circuits
    parameters: { n_pairs: 16, budgets: [1, 4, 12], alphas: [0.0, 1.0, 2.0], n_tried: 2, n_written: 4, new_tokens: 24 }
    vary:
      model: [HuggingFaceTB/SmolLM2-135M]
      language: ["C#"]
  - notebook: circuit_stability
    parameters: { n_pairs: 18, steps: 2 }
  - notebook: knowledge_conflict
    parameters: { n_rows: 16, n_known: 8, n_coherent: 2, n_patched: 4, more_heads: 10, n_controls: 5, new_tokens: 5 }
  - notebook: circuit_tuning
    parameters:
      methods: [circuit, random heads, full]
      rates: [0.00005, 0.0005]
      full_rates: [0.00005]
      sizes: [9]
      n_everywhere: 1
      n_retention: 24
      n_perturbed: 4
      n_prose: 2
  - notebook: pronoun_heads
    parameters: { n_tuning: 24, n_selection: 12, n_test: 48, top: 3, masses: [0.01, 0.99], n_draws: 1, n_seeds: 1, n_translated: 4 }
