# What the gateway fills in when no warm pod will do. Claimed pods belong to this ConfigMap, so they go with the release.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "sandbox.metadata" (list . "-templates" "gateway") | nindent 2 }}
data:
  pod.yaml: | {{- include "sandbox.workerPod" (dict "root" .) | nindent 4 }}
  image-pod.yaml: | {{- include "sandbox.workerPod" (dict "root" . "image" "__IMAGE__" "workdir" "__WORKDIR__") | nindent 4 }}
  {{- if .Values.volumes.enabled }}
  volume.yaml: | {{- include "sandbox.claim" .Values.volumes | nindent 4 }}
  {{- end }}
