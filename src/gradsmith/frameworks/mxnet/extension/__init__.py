"""The C++ extension of MXNet: one native operator that runs any op."""
