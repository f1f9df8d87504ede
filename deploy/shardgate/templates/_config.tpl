{{/*
The gate's config, and the volumes that it names, as JSON: {config, volumes: {NAME: SOURCE}}.

Each volume is mounted at /etc/shardgate/NAME, beside the config's own. A path enters the config only through
the helpers below, which also add its volume, so the two cannot disagree.
*/}}
{{- define "shardgate.layout" -}}
{{- $values := .Values -}}
{{- $volumes := dict "config" (dict "configMap" (dict "name" (include "shardgate.fullname" .))) -}}
{{- $host := ternary "[::]" $values.bindAddress (eq $values.bindAddress "::") -}}

{{- $listen := include "shardgate.keyPair" (list $volumes "listen-tls" $values.listen.tlsSecret) | fromJson -}}
{{- $_ := set $listen "address" (printf "%s:%d" $host (int $values.listen.port)) -}}

{{- $admin := include "shardgate.keyPair" (list $volumes "admin-tls" (include "shardgate.adminTLSSecret" .)) | fromJson -}}
{{- $_ = set $admin "address" (printf "%s:%d" $host (int $values.admin.port)) -}}
{{- $_ = set $admin "tokenFile" (include "shardgate.file" (list $volumes "admin-token" $values.admin.token "token")) -}}
{{- if ($values.admin.readToken).secret -}}
  {{- $_ = set $admin "readTokenFile" (include "shardgate.file" (list $volumes "admin-read-token" $values.admin.readToken "token")) -}}
{{- end -}}
{{- with $values.admin.clientCA -}}
  {{- $_ = set $admin "clientCAFile" (include "shardgate.ca" (list $volumes "admin-client-ca" .)) -}}
{{- end -}}
{{- range $role, $names := pick $values.admin "operators" "viewers" -}}
  {{- if $names }}{{ $_ = set $admin $role $names }}{{ end -}}
{{- end -}}

{{- $authentication := include "shardgate.trust" (list $volumes "" $values.authentication) | fromJson -}}

{{- $clusters := list -}}
{{- range $index, $given := $values.clusters -}}
  {{- $prefix := printf "cluster-%d-" $index -}}
  {{- $cluster := merge (pick $given "name" "shard" "paths" "hosts") (include "shardgate.trust" (list $volumes $prefix $given) | fromJson) -}}
  {{- with $given.tlsSecret -}}
    {{- $cluster = merge $cluster (include "shardgate.keyPair" (list $volumes (print $prefix "tls") .) | fromJson) -}}
  {{- end -}}
  {{- with $given.listen -}}
    {{- $_ = set $cluster "listen" (printf "%s:%d" $host (int .port)) -}}
  {{- end -}}
  {{- $clusters = append $clusters $cluster -}}
{{- end -}}

{{- $shards := list -}}
{{- range $index, $given := $values.shards -}}
  {{- $shard := pick $given "name" "kind" "url" "urls" "serverName" -}}
  {{- /* By index, since a shard's name need not be a valid name for a volume. */ -}}
  {{- $prefix := printf "shard-%d-" $index -}}
  {{- with $given.ca -}}
    {{- $_ = set $shard "caFile" (include "shardgate.ca" (list $volumes (print $prefix "ca") .)) -}}
  {{- end -}}
  {{- with $given.proxyClient -}}
    {{- $_ = set $shard "proxyClient" (include "shardgate.keyPair" (list $volumes (print $prefix "proxy-client") .tlsSecret) | fromJson) -}}
  {{- end -}}
  {{- with $given.lookupKubeconfig -}}
    {{- $_ = set $shard "lookupKubeconfig" (include "shardgate.kubeconfig" (list $volumes (print $prefix "lookup") .)) -}}
  {{- end -}}
  {{- $shards = append $shards $shard -}}
{{- end -}}

{{- $kcp := pick $values.kcp "identityHash" "shard" "hold" "wildcards" "shardsWithoutGate" -}}
{{- range $index, $given := $values.kcp.gates -}}
  {{- $gate := pick $given "shard" "url" "serverName" -}}
  {{- with $given.ca -}}
    {{- $_ = set $gate "caFile" (include "shardgate.ca" (list $volumes (printf "gate-%d-ca" $index) .)) -}}
  {{- end -}}
  {{- with $given.admin -}}
    {{- $gateAdmin := dict "url" .url "tokenFile" (include "shardgate.file" (list $volumes (printf "gate-%d-token" $index) .token "token")) -}}
    {{- with .ca -}}
      {{- $_ = set $gateAdmin "caFile" (include "shardgate.ca" (list $volumes (printf "gate-%d-admin-ca" $index) .)) -}}
    {{- end -}}
    {{- $_ = set $gate "admin" $gateAdmin -}}
  {{- end -}}
  {{- $_ = set $kcp "gates" (append ($kcp.gates | default list) $gate) -}}
{{- end -}}
{{- with $values.kcp.kubeconfig -}}
  {{- $_ = set $kcp "kubeconfig" (include "shardgate.kubeconfig" (list $volumes "kcp" .)) -}}
{{- end -}}

{{- $store := pick $values.state.kubernetes "namespace" "peerServerName" "keepEnded" "outOfTouchTimeout" -}}
{{- $_ = set $store "name" ($values.state.kubernetes.name | default (include "shardgate.fullname" .)) -}}
{{- with $values.state.kubernetes.kubeconfig -}}
  {{- $_ = set $store "kubeconfig" (include "shardgate.kubeconfig" (list $volumes "store" .)) -}}
{{- end -}}
{{- with $values.state.kubernetes.peerCA -}}
  {{- $_ = set $store "peerCAFile" (include "shardgate.ca" (list $volumes "peer-ca" .)) -}}
  {{- $_ = set $store "peerServerName" ($store.peerServerName | default (include "shardgate.adminHost" $)) -}}
{{- end -}}

{{- $config := dict "version" 1 "listen" $listen "admin" $admin "shards" $shards "state" (dict "kubernetes" $store) -}}
{{- $optional := pick $values "workers" "defaultCluster" "migration" "limits" "shutdown" "faults" -}}
{{- $_ = set $optional "authentication" $authentication -}}
{{- $_ = set $optional "clusters" $clusters -}}
{{- $_ = set $optional "kcp" $kcp -}}
{{- range $key, $value := $optional -}}
  {{- if $value }}{{ $_ = set $config $key $value }}{{ end -}}
{{- end -}}
{{- dict "config" $config "volumes" $volumes | toJson -}}
{{- end -}}

{{- define "shardgate.config" -}}
{{- (include "shardgate.layout" . | fromJson).config | toYaml -}}
{{- end -}}

{{/* Takes (list VOLUMES NAME REFERENCE KEYS). Mounts those keys, or all if there are none. */}}
{{- define "shardgate.mount" -}}
{{- $reference := index . 2 -}}
{{- $source := dict "defaultMode" 0440 -}}
{{- range index . 3 -}}
  {{- $_ := set $source "items" (append ($source.items | default list) (dict "key" . "path" .)) -}}
{{- end -}}
{{- if $reference.configMap -}}
  {{- $_ := set (first .) (index . 1) (dict "configMap" (set $source "name" $reference.configMap)) -}}
{{- else -}}
  {{- $_ := set (first .) (index . 1) (dict "secret" (set $source "secretName" $reference.secret)) -}}
{{- end -}}
{{- end -}}

{{/* Takes (list VOLUMES NAME REFERENCE DEFAULT-KEY), and gives the path. One key only: a CA's Secret may hold its key. */}}
{{- define "shardgate.file" -}}
{{- $key := (index . 2).key | default (last .) -}}
{{- include "shardgate.mount" (append (initial .) (list $key)) -}}
../{{ index . 1 }}/{{ $key }}
{{- end -}}

{{/* Takes (list VOLUMES NAME REFERENCE), and gives the path. */}}
{{- define "shardgate.ca" -}}
{{- include "shardgate.file" (append . "ca.crt") -}}
{{- end -}}

{{/* Likewise. The whole Secret, since a kubeconfig may name files beside itself. */}}
{{- define "shardgate.kubeconfig" -}}
{{- include "shardgate.mount" (append . list) -}}
../{{ index . 1 }}/{{ (last .).key | default "kubeconfig" }}
{{- end -}}

{{/* Takes (list VOLUMES PREFIX VALUES), and gives {clientCAFile, requestHeader} as JSON, as far as VALUES has them. */}}
{{- define "shardgate.trust" -}}
{{- $volumes := first . -}}
{{- $prefix := index . 1 -}}
{{- $trust := dict -}}
{{- with (last .).clientCA -}}
  {{- $_ := set $trust "clientCAFile" (include "shardgate.ca" (list $volumes (print $prefix "client-ca") .)) -}}
{{- end -}}
{{- with (last .).requestHeader -}}
  {{- $header := pick . "allowedNames" -}}
  {{- $_ := set $header "clientCAFile" (include "shardgate.ca" (list $volumes (print $prefix "request-header-ca") .clientCA)) -}}
  {{- $_ = set $trust "requestHeader" $header -}}
{{- end -}}
{{- toJson $trust -}}
{{- end -}}

{{/* Takes (list VOLUMES NAME SECRET), and gives {certFile, keyFile} as JSON. */}}
{{- define "shardgate.keyPair" -}}
{{- $name := index . 1 -}}
{{- include "shardgate.mount" (list (first .) $name (dict "secret" (last .)) (list "tls.crt" "tls.key")) -}}
{{- dict "certFile" (printf "../%s/tls.crt" $name) "keyFile" (printf "../%s/tls.key" $name) | toJson -}}
{{- end -}}
