services:
  default:
    image: python:3.13-bookworm  # or `build: .`
    working_dir: /srv
    command: python3 -m http.server 8000
    healthcheck:
      test: curl -fs http://127.0.0.1:8000/
    mem_limit: 256m
    network_mode: none
