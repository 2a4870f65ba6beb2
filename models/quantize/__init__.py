"""Post-training quantisation to int8, from unlabelled photos. `quantizer.py` has the steps in order."""
