"""PDFs and TIFFs, each drawn in a process of its own.

PDFium allows one thread, keeps caches from one file to the next, and cannot be stopped in mid-page.
"""
