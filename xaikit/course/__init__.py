"""The lessons in JupyterLab, as web pages and as slides."""
