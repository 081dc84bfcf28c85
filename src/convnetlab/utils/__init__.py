"""Small tools that know nothing of data sets or models."""
