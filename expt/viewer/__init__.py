"""`expt view`: clouds with their labels and predictions, as one page that works offline."""
