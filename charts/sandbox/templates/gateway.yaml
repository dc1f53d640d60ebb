{{- $name := .Release.Name }}
{{- $gateway := .Values.gateway }}
{{- if not (or .Values.tls.enabled .Values.publicUrl) }}
{{- fail "Without tls.enabled, tokens would cross the network in the clear. Set publicUrl to the https:// address of the proxy that ends TLS." }}
{{- end }}
{{- if and (contains "SANDBOX_WEBHOOK_URL" (toJson $gateway.env)) (not .Values.publicUrl) }}
{{- fail "The webhook sends links to the web page. Set publicUrl to the address at which people reach it." }}
{{- end }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "sandbox.metadata" (list . "-gateway" "gateway") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec: {{- include "sandbox.claim" $gateway.storage | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "sandbox.metadata" (list . "-gateway" "gateway") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "sandbox.selector" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "sandbox.labels" (list . "gateway") | nindent 8 }}
        {{- range $label, $value := $gateway.labels }}
        {{ $label }}: {{ quote $value }}
        {{- end }}
      annotations:
        # Any change of the values restarts it, so that it has them when Helm says that the upgrade is done.
        checksum/values: {{ omit .Values "warm" "check" | toJson | sha256sum }}
        {{- range $annotation, $value := $gateway.annotations }}
        {{ $annotation }}: {{ quote $value }}
        {{- end }}
    spec:
      {{- include "sandbox.placement" (list . $gateway) | nindent 6 }}
      terminationGracePeriodSeconds: 10
      serviceAccountName: {{ $name }}-gateway
      containers:
        - name: gateway
          image: {{ include "sandbox.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - gateway
            - --listen=0.0.0.0:8400
            - --root=/var/lib/sandbox/root
            - --release={{ $name }}
            - --templates=/etc/sandbox-templates
            - --owner={{ $name }}-templates
            - --tokens=/etc/sandbox-tokens
            - --worker-listen=0.0.0.0:8401
            - --worker-cert=/etc/sandbox-identity/tls.crt
            - --worker-key=/etc/sandbox-identity/tls.key
            {{- if .Values.tls.enabled }}
            - --tls-cert=/etc/sandbox-tls/tls.crt
            - --tls-key=/etc/sandbox-tls/tls.key
            {{- end }}
            {{- with .Values.publicUrl }}
            - --tls-proxy={{ . }}
            {{- end }}
            {{- with $gateway.expireIdle }}
            - --expire-idle={{ . }}
            {{- end }}
            {{- with $gateway.expireIdleVolumes }}
            - --expire-idle-volumes={{ . }}
            {{- end }}
            {{- include "sandbox.policyOptions" . | indent 12 }}
            {{- range .Values.images }}
            - {{ print "--image=" .name | quote }}
            {{- end }}
            {{- range $gateway.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: XDG_STATE_HOME, value: /var/lib/sandbox/state}
            {{- range $gateway.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: api, containerPort: 8400}
            - {name: records, containerPort: 8401}
          {{- $health := printf "{port: api, path: /health, scheme: %s}" (ternary "HTTPS" "HTTP" .Values.tls.enabled) }}
          startupProbe: {httpGet: {{ $health }}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 600}
          livenessProbe: {httpGet: {{ $health }}, periodSeconds: 20, timeoutSeconds: 20, failureThreshold: 6}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson $gateway.resources }}
          securityContext:
            {{- include "sandbox.unprivileged" . | nindent 12 }}
            seccompProfile: {type: RuntimeDefault}
          {{- $secrets := dict "tokens" (.Values.tokens.secretName | default (print $name "-tokens")) }}
          {{- $_ := set $secrets "identity" (.Values.identity.secretName | default (print $name "-identity")) }}
          {{- if .Values.tls.enabled }}{{ $_ := set $secrets "tls" (.Values.tls.secretName | default (print $name "-tls")) }}{{ end }}
          {{- with $gateway.secretName }}{{ $_ := set $secrets "secrets" . }}{{ end }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/sandbox}
            - {name: tmp, mountPath: /tmp}
            - {name: policies, mountPath: /etc/sandbox, readOnly: true}
            {{- range keys $secrets | sortAlpha | concat (list "templates") }}
            - {name: {{ . }}, mountPath: /etc/sandbox-{{ . }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: {{ $name }}-gateway}}
        - {name: tmp, emptyDir: {}}
        - {name: policies, configMap: {name: {{ $name }}-policies}}
        - {name: templates, configMap: {name: {{ $name }}-templates}}
        {{- range $volume, $secret := $secrets }}
        - {name: {{ $volume }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sandbox.metadata" (list . "" "gateway") | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "sandbox.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: {{ ternary "https" "http" .Values.tls.enabled }}, port: {{ .Values.service.port }}, targetPort: api}
---
# Where workers send their audit logs. It is a Service of its own, so that no load balancer offers it to the world.
apiVersion: v1
kind: Service
metadata: {{- include "sandbox.metadata" (list . "-records" "gateway") | nindent 2 }}
spec:
  publishNotReadyAddresses: true
  selector: {{- include "sandbox.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: records, port: 8401, targetPort: records}
