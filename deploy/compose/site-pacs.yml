# Adds the DICOM port to site.yml. See docs/deployment.md.
services:
  site:
    environment:
      ATTUNE_SITE_PACS: ${PACS:?the PACS as AE_TITLE@HOST:PORT}
      ATTUNE_SITE_PACS_LISTEN: 0.0.0.0:11112
    ports: ["11112:11112"]
