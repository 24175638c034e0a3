"""SimAMWS attention: kernels, launcher, autograd function and reference."""
