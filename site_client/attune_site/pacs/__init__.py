"""DICOM networking: studies arrive from a PACS, and reports and overlays return to it."""
