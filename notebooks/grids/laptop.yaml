# The public data on models that fit a laptop. This grid makes the committed figures.
runs:
  - notebook: audit
    parameters: { model: HuggingFaceTB/SmolLM2-135M, other_model: HuggingFaceTB/SmolLM2-135M-Instruct, pairs: induction, size: 200, budgets: [50, 100, 400] }
  - notebook: syntax_circuits
    parameters: &sizes
      programs: public
      n_controls: 299
      new_tokens: 128
    vary:
      model:
        - HuggingFaceTB/SmolLM2-135M
        - HuggingFaceTB/SmolLM2-135M-Instruct
        - HuggingFaceTB/SmolLM2-360M
        - HuggingFaceTB/SmolLM2-360M-Instruct
      language: [Rust, "C#", PHP]
  - notebook: syntax_circuits
    parameters: *sizes
    vary:
      model: [HuggingFaceTB/SmolLM2-135M]
      language: [Rust, "C#", PHP]
      probe: [natural, keyword]
