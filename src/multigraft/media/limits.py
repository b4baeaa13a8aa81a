"""Limits on images, which are checked before any is decoded."""

MAX_IMAGE_BYTES = 32 << 20  # of one file
MAX_PIXELS = 1 << 26  # A phone's largest usual photo has 50 million.
MAX_SIDE = 1 << 16  # Resizing takes memory for each row and column, however thin the image is.
# Each scan of a progressive JPEG passes over the whole image, and may take only a few bytes. An
# encoder writes about ten. The video in a motion photo has up to 600 false markers by chance.
MAX_JPEG_SCANS = 1000
# Of all the images in one prompt.
MAX_TOTAL_BYTES = 128 << 20
MAX_TOTAL_PIXELS = 1 << 29
