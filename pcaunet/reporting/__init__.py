"""Tables, pages and DICOM objects: what people read."""
