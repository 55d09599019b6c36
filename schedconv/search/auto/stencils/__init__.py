"""Filters, pools and pointwise Funcs, alone or fused. The cost model picks their kernels and tiles."""
