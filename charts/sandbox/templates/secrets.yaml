{{- /*
Each Secret is made once, and read back at every upgrade. They outlast an uninstall, as do the volumes that they open.
The policies' ConfigMap is in this file because it needs the certificate that was made here.
*/}}
{{- define "sandbox.keptSecret" -}}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "sandbox.metadata" (list .root .suffix "gateway") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep, names: {{ .names | default "" | quote }}}
data: {{- toYaml .data | nindent 2 }}
{{ end }}
{{- $name := .Release.Name }}
{{- $namespace := .Release.Namespace }}

{{- if not .Values.tokens.secretName }}
{{- $data := (lookup "v1" "Secret" $namespace (print $name "-tokens")).data | default dict }}
{{- range list "agent" "approver" "admin" }}
{{- $_ := set $data . (get $data . | default (print "sbx_" (randAlphaNum 43) | b64enc)) }}
{{- end }}
{{ include "sandbox.keptSecret" (dict "root" . "suffix" "-tokens" "data" $data) }}
{{- end }}

{{- if and .Values.tls.enabled (not .Values.tls.secretName) }}
{{- $kept := lookup "v1" "Secret" $namespace (print $name "-tls") }}
{{- $data := $kept.data | default dict }}
{{- $service := print $name "." $namespace ".svc" }}
{{- $hosts := concat (list $service $name (print $name "." $namespace) (print $service ".cluster.local") "localhost" "127.0.0.1") .Values.tls.hosts }}
{{- with .Values.publicUrl }}{{ $hosts = append $hosts (urlParse .).hostname }}{{ end }}
{{- /* New names get a new certificate from the same authority, so clients go on trusting it. */}}
{{- if ne (dig "metadata" "annotations" "names" "" $kept) (join "," $hosts) }}
{{- $authority := "" }}
{{- if $data }}
{{- $authority = buildCustomCert (get $data "ca.crt") (get $data "ca.key") }}
{{- else }}
{{- $authority = genCAWithKey (print $name " authority") 3650 (genPrivateKey "ecdsa") }}
{{- end }}
{{- $addresses := list }}
{{- range $hosts }}{{ if regexMatch "^[0-9.]+$|:" . }}{{ $addresses = append $addresses . }}{{ end }}{{ end }}
{{- $signed := genSignedCertWithKey $name $addresses $hosts 3650 $authority (genPrivateKey "ecdsa") }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "ca.key" (b64enc $authority.Key) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
{{ include "sandbox.keptSecret" (dict "root" . "suffix" "-tls" "data" $data "names" (join "," $hosts)) }}
{{- end }}

{{- $certificate := .Values.identity.certificate }}
{{- if .Values.identity.secretName }}
{{- $_ := required "With identity.secretName, set identity.certificate to the text of its tls.crt." $certificate }}
{{- else }}
{{- $data := (lookup "v1" "Secret" $namespace (print $name "-identity")).data }}
{{- if not $data }}
{{- $made := genSelfSignedCertWithKey "sandbox gateway" nil nil 36500 (genPrivateKey "ecdsa") }}
{{- $data = dict "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) }}
{{- end }}
{{- $certificate = get $data "tls.crt" | b64dec }}
{{ include "sandbox.keptSecret" (dict "root" . "suffix" "-identity" "data" $data) }}
{{- end }}
---
# Workers get the certificate from here. If they mounted the Secret, their nodes could read its key.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "sandbox.metadata" (list . "-policies" "worker") | nindent 2 }}
data:
  gateway.crt: {{ toJson $certificate }}
  {{- include "sandbox.policyFiles" . | indent 2 }}
