# Every setting of the papers, on their own models and at their own sizes. It needs GPUs, and has never been run at
# this size: docs/paper-grid.md has what was checked, the memory it needs and where it departs from the papers.
runs:
  # Kumar et al. A run covers every budget, so these 40 runs hold the paper's 55 settings. With 599 controls, one
  # circuit among 30 can survive the correction for multiple tests.
  - notebook: syntax_circuits
    parameters: &code { tasks: public, programs: public, n_tried: 20, n_written: 20, alphas: [0, 0.25, 0.5, 1, 2, 4, 8], budgets: [1, 2, 4, 8, 12, 20, 40], context_tokens: 256, n_controls: 599, new_tokens: 128, dtype: float16 }
    vary:
      model:
        - deepseek-ai/deepseek-coder-1.3b-base
        - deepseek-ai/deepseek-coder-1.3b-instruct
        - deepseek-ai/deepseek-coder-6.7b-base
        - deepseek-ai/deepseek-coder-6.7b-instruct
        - codellama/CodeLlama-7b-hf
        - codellama/CodeLlama-7b-Instruct-hf
      language: [Rust, "C#", PHP]
  - notebook: syntax_circuits
    parameters: { <<: *code, dtype: bfloat16 } # Qwen overflows in float16
    vary:
      model:
        - Qwen/Qwen2.5-Coder-7B
        - Qwen/Qwen2.5-Coder-7B-Instruct
        - Qwen/Qwen2.5-Coder-14B
        - Qwen/Qwen2.5-Coder-14B-Instruct
      language: [Rust, "C#", PHP]
  - notebook: syntax_circuits
    parameters: { <<: *code, n_pairs: 128 }
    vary:
      model: [deepseek-ai/deepseek-coder-1.3b-base, deepseek-ai/deepseek-coder-6.7b-base, codellama/CodeLlama-7b-hf]
      language: ["C#", PHP]
      probe: [natural]
  - notebook: syntax_circuits
    parameters: { <<: *code, n_pairs: 128, dtype: bfloat16 }
    vary:
      model: [Qwen/Qwen2.5-Coder-7B, Qwen/Qwen2.5-Coder-14B]
      language: ["C#", PHP]
      probe: [natural]

  # Sun. Operands of 1 to 8 digits make 64 subtasks.
  - notebook: circuit_stability
    parameters: { digits: 8, n_pairs: 1000, same_examples: false, seed: 42 }
    vary:
      model: [google/gemma-2-2b]
      task: [arithmetic]
  - notebook: circuit_stability
    parameters: { n_pairs: 420, same_examples: false, seed: 42 } # six parts of 70
    vary:
      model: [microsoft/phi-1_5, google/gemma-2-2b] # the paper names the first, and its code loads the second
      task: [boolean]
  - notebook: circuit_stability
    parameters: { items: public, n_pairs: 240, reply_tokens: 200, seed: 42, dtype: bfloat16 } # twelve parts of 20
    vary:
      model: [meta-llama/Llama-3.1-8B, google/gemma-2-9b]
      task: [sports]

  # Pandere et al. ParaConflict has 2,146 facts, so every one that a tokenizer can use is used.
  - notebook: knowledge_conflict
    parameters: &conflict
      { model: meta-llama/Llama-3.2-3B, facts: public, n_rows: 2146, n_known: 2146, n_coherent: 2146, n_patched: 2146, dtype: bfloat16 }
    vary:
      tuned_model: [meta-llama/Llama-3.2-3B-Instruct]
  - notebook: knowledge_conflict
    parameters: { <<: *conflict, model: Qwen/Qwen2.5-3B }
    vary:
      tuned_model: [Qwen/Qwen2.5-3B-Instruct]
  - notebook: knowledge_conflict
    parameters: { <<: *conflict, model: google/gemma-3-4b-pt }
    vary:
      tuned_model: [google/gemma-3-4b-it]

  # Nur'aini et al. Their one learning rate, 0.00005, is a point of every curve.
  - notebook: circuit_tuning
    parameters: &tuning
      data: public
      source: Indonesian
      n_competence: 0
      competence_rate: 0.00005
      n_discovery: 50
      sizes: [25, 50, 75, 100]
      n_seeds: 4
      epochs: 5
      methods: [circuit, random heads, LoRA, full, paper's rules, least relevant, near zero, heads only, norms only]
      rates: [0.00005, 0.0003, 0.0015]
      full_rates: [0.000002, 0.00001, 0.00005]
      n_perturbed: 200
      n_prose: 64
    vary:
      model: [meta-llama/Llama-3.2-1B-Instruct, meta-llama/Llama-3.2-3B-Instruct]
      target: &local [Acehnese, Buginese, Javanese, Minangkabau]
  - notebook: circuit_tuning
    parameters: { <<: *tuning, n_competence: 50 }
    vary:
      model: [Qwen/Qwen2.5-0.5B]
      target: *local
  - notebook: circuit_tuning
    parameters: { <<: *tuning, task: nli, source: English, n_competence: 250 }
    vary:
      model: [meta-llama/Llama-3.2-1B-Instruct, Qwen/Qwen2.5-0.5B]
      target: [Thai, Vietnamese, Spanish, Chinese]

  # Mąka et al. The sizes are above those of the splits, so every item is used. First the stock models on single
  # sentences, then the same fine-tuned with context.
  - notebook: pronoun_heads
    parameters: &pronouns
      { items: public, until: end, n_tuning: 8347, n_selection: 14000, n_test: 14000, n_draws: 20, n_translated: 2000 }
    vary:
      model: [Helsinki-NLP/opus-mt-en-de]
      language: [German]
      context: [0]
  - notebook: pronoun_heads
    parameters: *pronouns
    vary:
      model: [facebook/nllb-200-distilled-600M]
      language: [German, French]
      context: [0]
  - notebook: pronoun_heads
    parameters: { <<: *pronouns, n_context_tuning: 2000, separator: "</sep>" }
    vary:
      model: [Helsinki-NLP/opus-mt-en-de]
      language: [German]
      context: [1, 3]
  - notebook: pronoun_heads
    parameters: { <<: *pronouns, n_context_tuning: 2000, separator: "</s>" }
    vary:
      model: [facebook/nllb-200-distilled-600M]
      language: [German, French]
      context: [1, 3]
