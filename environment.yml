# blockseg with the two engines that only conda-forge has. `pip install .` alone runs everything else.
#   conda env create -f environment.yml
name: blockseg
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - nifty>=1.2.4 # PyPI's `nifty` is an unrelated package
  - vigra>=1.12
  - pip
  - pip:
      - -e .[test]
