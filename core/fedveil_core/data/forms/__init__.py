"""A user's data other than tables: NumPy files, folders of images, and what a factory returns."""
