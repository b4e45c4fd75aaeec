# Four nodes under Kubeflow's training operator. The run is named after the PyTorchJob.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: pretrain-70b
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        metadata:
          labels:
            mfu-exporter: enabled
        spec:
          containers:
            - name: pytorch
              image: your-training-image
              command: [mfu-exporter, run, --, torchrun, train.py]
              ports:
                - name: mfu-metrics
                  containerPort: 21400
              resources:
                limits:
                  nvidia.com/gpu: 8
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: shm, emptyDir: {medium: Memory}}
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template: *pod
