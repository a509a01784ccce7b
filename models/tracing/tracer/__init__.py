"""Runs transformers' own model on tensors that have no contents, and writes down what it does.

The planner embeds these files, runs `main` in the user's Python, and caches what it prints. models/tracing/trace.h
describes that output.
"""
