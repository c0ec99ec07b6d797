"""The wire protocol, keys, audit log and transport that the coordinator and the sites share."""
