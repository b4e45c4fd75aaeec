# A Job that knows nothing of the agent.
apiVersion: batch/v1
kind: Job
metadata:
  name: sft-7b
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: your-training-image
          command: [python, train.py]
          resources:
            limits:
              nvidia.com/gpu: 1
