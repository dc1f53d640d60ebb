{{- /* A second wall, where the cluster enforces it. Lanes have no network, and workers obey only the gateway, without it. */}}
{{- if .Values.networkPolicy.enabled }}
{{- $gateway := dict "matchLabels" (include "sandbox.selector" (list . "gateway") | fromYaml) | toJson }}
{{- $workers := dict "matchLabels" (include "sandbox.selector" (list . "worker") | fromYaml) | toJson }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sandbox.metadata" (list . "-workers" "worker") | nindent 2 }}
spec:
  podSelector: {{ $workers }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {{ $gateway }}}]
      ports: [{port: 8400}]
  egress:
    - to: [{podSelector: {{ $gateway }}}]
      ports: [{port: 8401}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: {{ toJson .Values.networkPolicy.privateRanges }}}
        - ipBlock: {cidr: "2000::/3"}
    {{- range .Values.networkPolicy.egress }}
    - {{ toJson . }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sandbox.metadata" (list . "-gateway" "gateway") | nindent 2 }}
spec:
  podSelector: {{ $gateway }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8400}]
    - from: [{podSelector: {{ $workers }}}]
      ports: [{port: 8401}]
{{- end }}
