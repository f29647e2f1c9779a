# A site. It publishes no port. docs/join.md explains the variables.
name: fedrt-client
services:
  fedrt:
    image: fedrt-client
    pull_policy: never # built here, never fetched
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      target: client
      args: [BASE, HTTPS_PROXY, https_proxy, NO_PROXY, no_proxy]
    user: ${FEDRT_USER:?set it to the uid:gid that owns FEDRT_STATE and may read FEDRT_DATA}
    group_add:
      - ${FEDRT_DATA_GROUP:-65534} # a gid that may read FEDRT_DATA; the default is nogroup
    environment: [HTTPS_PROXY, https_proxy, NO_PROXY, no_proxy]
    volumes:
      - ${FEDRT_STATE:?set it to a directory for the key, the audit log and models}:/state
      - ${FEDRT_DATA:?set it to the directory of scans}:/data:ro
    restart: unless-stopped
    init: true
    read_only: true
    tmpfs: ["/tmp:exec"] # GPU kernels are compiled there
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local # rotates
    deploy: # remove this block on a machine without a GPU
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
