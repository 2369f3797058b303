# Headless: a handle is good on one replica only, so clients must see each ready pod's address.
apiVersion: v1
kind: Service
metadata:
  {{- include "kernelserve.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "kernelserve.selector" . | nindent 4 }}
  ports:
    # Without appProtocol, a mesh would go by the port's name, and take TLS for plaintext gRPC.
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: {{ empty .Values.tls.secretName | ternary "grpc" "tls" }}}
    - {name: metrics, port: 9400, targetPort: metrics, appProtocol: http}
