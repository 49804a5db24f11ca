# Speed beside other tools. Run it on an otherwise idle machine.
runs:
  - notebook: patching
