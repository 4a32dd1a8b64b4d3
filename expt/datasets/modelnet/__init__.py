"""ModelNet40 and ModelNet10 (Wu et al., CVPR 2015), in each of their usual packagings."""
