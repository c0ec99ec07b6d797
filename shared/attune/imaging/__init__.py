"""Reading, preprocessing, quality control and caching of T1 scans."""
