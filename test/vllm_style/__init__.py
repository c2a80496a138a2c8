"""A small language-model server that compiles the way vLLM does, for the tests here and for bench/serving.py."""
