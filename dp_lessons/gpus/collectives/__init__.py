"""Calls between ranks: a checker that stops ranks which disagree, and NCCL's part."""
