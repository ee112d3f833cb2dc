"""From chest X-rays or CT scans to a COVID-19 classifier and an honest report.

For research, not for diagnosis.
"""

import lazy_loader

# The public names stand in __init__.pyi, and are imported on first use, as JAX takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
