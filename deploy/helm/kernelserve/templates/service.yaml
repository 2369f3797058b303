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
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9400, targetPort: metrics}
