"""What people see of a dataset: `report.html`, and the answers of `mm-assets show`."""
