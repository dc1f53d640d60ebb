{{/*
A worker's pod: the one template of the warm pools, of the pods that the gateway makes, and of the check's trial.
Takes a dict with `root`, and for a task image also `image` and `workdir`.
*/}}
{{- define "sandbox.workerPod" -}}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $release := $root.Release }}
{{- $annotations := deepCopy $values.worker.annotations }}
{{- with .image }}{{ $_ := set $annotations "sandbox-image" . }}{{ end }}
{{- with .workdir }}{{ $_ := set $annotations "sandbox-workdir" . }}{{ end -}}
metadata:
  labels:
    {{- include "sandbox.labels" (list $root "worker") | nindent 4 }}
    {{- range $name, $value := $values.worker.labels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
  annotations: {{ toJson $annotations }}
spec:
  {{- include "sandbox.placement" (list $root $values.worker) | nindent 2 }}
  automountServiceAccountToken: false
  # A lane mounts a /proc of its own. The kernel allows that only where the pod's is unmasked, and Kubernetes allows
  # that only in a user namespace, in which the pod's ids are nobody's on the node.
  hostUsers: false
  terminationGracePeriodSeconds: 10
  containers:
    - name: worker
      {{- if .image }}
      # What `sandbox image pack` makes of it: the worker's image, with the task's files in one more layer.
      image: {{ print $values.packedImagePrefix .image "-sandbox-" $root.Chart.AppVersion | quote }}
      {{- else }}
      image: {{ include "sandbox.image" $root }}
      {{- end }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        - worker
        - --root=/work
        - --listen=0.0.0.0:8400
        - --gateway=https://{{ $release.Name }}-records.{{ $release.Namespace }}.svc:8401
        - --gateway-cert=/etc/sandbox/gateway.crt
        - --reserve={{ $release.Name }}.{{ $release.Namespace }}.svc:{{ $values.service.port }}
        {{- with $values.publicUrl }}
        {{- $host := (urlParse .).host }}
        - --reserve={{ $host }}{{ if not (regexMatch ":[0-9]+$" $host) }}:443{{ end }}
        {{- end }}
        {{- with .workdir }}
        - {{ print "--workdir=" . | quote }}
        {{- end }}
        {{- include "sandbox.policyOptions" $root | indent 8 }}
      env:
        - {name: SANDBOX_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
      ports:
        - {name: worker, containerPort: 8400}
      # The port opens once a lane works. After that no probe runs, so a busy sandbox is never taken for a dead one.
      startupProbe: {tcpSocket: {port: worker}, periodSeconds: 1, failureThreshold: 600}
      terminationMessagePolicy: FallbackToLogsOnError
      resources: {{ toJson $values.worker.resources }}
      securityContext:
        {{- include "sandbox.unprivileged" . | nindent 8 }}
        procMount: Unmasked
        # The runtime's default profile refuses the namespaces that lanes are made of. The worker sets a filter of its own.
        {{- with $values.worker.seccompProfile }}
        seccompProfile: {type: Localhost, localhostProfile: {{ quote . }}}
        {{- else }}
        seccompProfile: {type: Unconfined}
        {{- end }}
        {{- range $key := list "appArmorProfile" "seLinuxOptions" }}
        {{- with get $values.worker $key }}
        {{ $key }}: {{ toJson . }}
        {{- end }}
        {{- end }}
      volumeMounts:
        - {name: data, mountPath: /work}
        - {name: tmp, mountPath: /tmp}
        - {name: policies, mountPath: /etc/sandbox, readOnly: true}
  volumes:
    - {name: data, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
    - {name: policies, configMap: {name: {{ $release.Name }}-policies}}
{{- end }}
