# The audit, explain, label_text and the studies with their defaults, on small models and the starter data.
# Use it with --only for your own model or data.
runs:
  - notebook: audit
  - notebook: explain
  - notebook: syntax_circuits
    vary:
      model: [HuggingFaceTB/SmolLM2-135M, HuggingFaceTB/SmolLM2-135M-Instruct]
      language: ["C#"]
  - notebook: circuit_stability
  - notebook: knowledge_conflict
  - notebook: circuit_tuning
  - notebook: label_text
  - notebook: pronoun_heads
