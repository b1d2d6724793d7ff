"""Con2EM (Cao and Chen, arXiv 2412.10089), on features. docs/method.md maps the equations to this code."""
