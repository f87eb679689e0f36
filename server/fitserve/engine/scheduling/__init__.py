"""Decides what each step computes: admission, preemption, chunked prefill and draft lengths."""
