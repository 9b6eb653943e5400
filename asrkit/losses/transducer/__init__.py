"""The RNN-T and TDT losses, fused with the joint network."""
