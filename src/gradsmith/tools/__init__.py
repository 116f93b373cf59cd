"""Tools that audit ops and models. They reach a framework only through its folder."""
