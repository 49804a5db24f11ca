# The explain notebook, unchanged, on several tasks and models. This grid makes the committed explorers.
runs:
  - notebook: explain
    vary:
      n_pairs: [800]
      seed: [6, 7, 8]  # the search was developed on others
  - notebook: explain
    parameters: { n_pairs: 320 }
    vary:
      seed: [6, 7, 8]
  - notebook: explain
    parameters: { n_pairs: 320 }
    vary:
      pairs: [greater-than]
  - notebook: explain
    parameters: { n_pairs: 320, model: EleutherAI/pythia-70m }
    vary:
      pairs: [agreement]
  - notebook: explain
    parameters: { n_pairs: 320, model: HuggingFaceTB/SmolLM2-135M, size: 400 }
    vary:
      pairs: [induction]
  - notebook: explain
    parameters: { n_pairs: 320, kind: neurons, size: 200 }
    vary:
      pairs: [agreement]
