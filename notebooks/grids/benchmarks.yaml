# Speed beside other tools, and the quality of learned circuits. Run it on an otherwise idle machine.
runs:
  - notebook: patching
  - notebook: sites
  - notebook: edges
  - notebook: precision
  - notebook: memory
  - notebook: similarity_speed
  - notebook: attention_speed
  - notebook: survey
  - notebook: survey
    parameters:
      jobs: [patch, head_saliency, EAP, evaluate_circuits, measure, generate, tune LoRA]
      on_many: []
      repeats: 2
    vary:
      model: [HuggingFaceTB/SmolLM2-360M]
  - notebook: survey
    parameters:
      jobs: [patch, "patch, the stream", "attribute, neurons", EAP, evaluate_circuits, measure]
      on_many: []
    vary:
      dtype: [bfloat16]
  - notebook: translation_survey
  - notebook: tuning_speed
    vary:
      precision: [float32, bfloat16]
  - notebook: error_rates
  - notebook: mib
    parameters: { split: test, n_train: 600, n_test: 1000, steps: 400, n_seeds: 5 }
  - notebook: pruning_baseline
  - notebook: circuit_quality
  - notebook: circuit_quality
    parameters: { n_pairs: 200, steps: 300, n_seeds: 1 }
    vary:
      task: [greater-than]
  - notebook: circuit_quality
    parameters: { model: HuggingFaceTB/SmolLM2-135M, n_pairs: 125, size: 200, steps: 200, n_seeds: 1 }
    vary:
      task: [induction]
