"""DICOM studies as exported: finding them, choosing series, reading pixels and structures."""
