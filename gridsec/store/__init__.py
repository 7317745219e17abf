"""The HDF5 sample store."""
