# coordinator or site
role: coordinator
# Built from deploy/Dockerfile and pushed to your registry.
image: attune:cpu
# An existing claim, mounted read-only at /data: the source cohort and the model, or a site's scans.
dataClaim: ""
# Keys, models and the cache of prepared scans.
storage:
  size: 50Gi
  className: ""
# Keys of docs/configuration.md, such as {min_participants: 50}. They override config.toml.
config: {}
# For a GPU: {limits: {nvidia.com/gpu: 1}}
resources:
  requests: { cpu: "1", memory: 2Gi }
# Expose metrics on the cluster network, without authentication.
metrics: false

coordinator:
  # HOST:PORT that sites connect to. It must route to the service with TLS passthrough.
  address: attune.example.org:8443
  serviceType: LoadBalancer

site:
  # A secret whose key `invite` is the invite file. It is needed until the site has joined.
  inviteSecret: attune-invite
  # The type of the service for DICOM port 11112, which exists if `config.pacs` is set.
  pacsServiceType: ClusterIP
