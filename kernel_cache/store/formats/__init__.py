"""The formats of records, remote objects, signatures and bundles. Each is described beside its parser."""
