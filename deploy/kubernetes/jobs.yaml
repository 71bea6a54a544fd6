# Where jobs' pods run, and all that the server may do there. Whoever can create a Job can use any Secret or
# volume of its namespace, so the server lives in another.
apiVersion: v1
kind: Namespace
metadata:
  name: gangrun-jobs
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gangrun-server
  namespace: gangrun-jobs
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, delete]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # Only with Kueue
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list]
  # Only with Volcano
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [create, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gangrun-server
  namespace: gangrun-jobs
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gangrun-server
subjects:
  - kind: ServiceAccount
    name: gangrun-server
    namespace: gangrun
