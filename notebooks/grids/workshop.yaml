# The solved lessons: a rehearsal of the workshop. They need GPT-2 and nothing else from the network.
runs:
  - notebook: 1_residual_stream_solved
  - notebook: 2_patching_solved
  - notebook: 3_edges_solved
  - notebook: 4_is_it_real_solved
  - notebook: 5_decomposition_solved
  - notebook: 6_acting_solved
  - notebook: 7_mechanism_solved
