# One node with eight GPUs. The run is named after the Job.
apiVersion: batch/v1
kind: Job
metadata:
  name: sft-7b
spec:
  template:
    metadata:
      labels:
        mfu-exporter: enabled
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: your-training-image
          command: [mfu-exporter, run, --, torchrun, --nproc-per-node=8, train.py]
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
