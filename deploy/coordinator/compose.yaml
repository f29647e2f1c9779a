# The coordinator. docs/coordinate.md explains the variables.
name: fedrt-coordinator
services:
  fedrt:
    image: fedrt-coordinator
    pull_policy: never # built here, never fetched
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      target: coordinator
      args: [BASE, HTTPS_PROXY, https_proxy, NO_PROXY, no_proxy]
    user: ${FEDRT_USER:?set it to the uid:gid that owns FEDRT_STATE}
    volumes:
      - ${FEDRT_STATE:?set it to a directory for keys, studies and runs}:/state
    ports:
      - ${FEDRT_PORT:-8443}:${FEDRT_PORT:-8443}
    restart: unless-stopped
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local # rotates
