{{- /*
RBAC can grant making pods only as a whole, and Pod Security must be off in this namespace. Without this, whoever took
over the gateway could start a privileged pod, and so take over a node.
*/}}
{{- if .Values.admissionPolicy.enabled }}
{{- $name := print "sandbox." .Release.Namespace "." .Release.Name }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}}
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}}
    resourceRules:
      - {operations: [CREATE], apiGroups: ["", apps], apiVersions: [v1], resources: [pods, statefulsets]}
  matchConditions:
    - name: by-the-gateway
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}-gateway'
  variables:
    - name: pod
      expression: "request.resource.resource == 'pods' ? dyn(object).spec : dyn(object).spec.template.spec"
    - name: contexts
      expression: (variables.pod.containers + variables.pod.?initContainers.orValue([])).map(c, c.securityContext)
  validations:
    - message: A worker must have its own user namespace, and no service account's token.
      expression: "!variables.pod.?hostUsers.orValue(true) && !variables.pod.?automountServiceAccountToken.orValue(true)"
    - message: A worker's volumes must be empty folders, ConfigMaps or claims.
      expression: variables.pod.?volumes.orValue([]).all(v, has(v.emptyDir) || has(v.configMap) || has(v.persistentVolumeClaim))
    - message: A worker must not be root, and must have no capabilities.
      expression: >-
        variables.contexts.all(c, c.runAsNonRoot && !c.allowPrivilegeEscalation && !c.?privileged.orValue(false)
        && c.capabilities.drop == ['ALL'] && !has(c.capabilities.add))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ $name }}}
spec: {policyName: {{ $name }}, validationActions: [Deny]}
{{- end }}
