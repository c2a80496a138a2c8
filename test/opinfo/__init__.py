"""Holds Cupola to eager's results on the samples of torch's own OpInfo and ModuleInfo databases."""
